zero_optimization:
  stage: 2
