zero_optimization:
  stage: 3
