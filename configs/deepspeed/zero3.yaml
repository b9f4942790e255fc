zero_optimization:
  stage: 3
data_types:
  grad_accum_dtype: fp32
