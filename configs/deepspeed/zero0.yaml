zero_optimization:
  stage: 0
