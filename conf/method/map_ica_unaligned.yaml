# @package _global_
# map_ica without its permutation alignment.
defaults:
  - override /prior: sectors

method:
  name: torchbss.experiments.baselines.ablations.map_ica_unaligned
  label: map_ica_unaligned
