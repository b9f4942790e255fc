zero_optimization:
  stage: 2
data_types:
  grad_accum_dtype: fp32
