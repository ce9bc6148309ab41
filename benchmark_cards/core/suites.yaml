# A benchmark is here only if it passes its audit under three card seeds.
digits_core:
  - digits_linear_datamodeling
  - digits_fixed_lds_99
  - digits_leave_one_out
  - digits_counterfactual_removal
  - digits_data_selection
mnist_core:
  - mnist_linear_datamodeling
  - mnist_fixed_lds_90
  - mnist_leave_one_out
  - mnist_counterfactual_removal
  - mnist_data_selection
