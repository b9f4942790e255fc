zero_optimization:
  stage: 1
