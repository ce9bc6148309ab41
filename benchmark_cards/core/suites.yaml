# A benchmark is here only if it passes its audit under its card's own seed.
digits_core:
  - digits_linear_datamodeling
  - digits_fixed_lds_99
  - digits_leave_one_out
  - digits_removal_6
mnist_core:
  - mnist_linear_datamodeling
  - mnist_fixed_lds_90
  - mnist_mlp_leave_one_out
  - mnist_removal_10
text_core:
  - sst2_tiny_linear_datamodeling
  - sst2_tiny_fixed_lds_99
  - sst2_tiny_leave_one_out
  - sst2_tiny_removal_8
diffusion_core:
  - digits_diffusion_lds
  - mnist_diffusion_lds
lm_core:
  - pythia_fixed_lds_99
  - pythia_removal_3
  - pythia_token_removal_80
