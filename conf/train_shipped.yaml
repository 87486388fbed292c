# How the shipped network was trained. docs/model.md has its data.
defaults:
  - train_model
  - _self_

start: null
held_out: 0.03
n_train: 2400
steps: 8600
learning_rate: 4e-3
