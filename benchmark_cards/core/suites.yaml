# A benchmark is here only if it passes its audit under three card seeds.
digits_core:
  - digits_linear_datamodeling
  - digits_fixed_lds_99
  - digits_leave_one_out
  - digits_removal_6
  - digits_selection_50
  - digits_multi_shortcut_detection
mnist_core:
  - mnist_linear_datamodeling
  - mnist_fixed_lds_90
  - mnist_mlp_leave_one_out
  - mnist_removal_10
  - mnist_selection_50
  - mnist_multi_shortcut_detection
text_core:
  - sst2_tiny_linear_datamodeling
  - sst2_tiny_fixed_lds_99
  - sst2_tiny_leave_one_out
  - sst2_tiny_removal_8
  - sst2_multi_shortcut_detection
