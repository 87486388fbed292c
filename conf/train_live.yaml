# How the live separator's shipped network was trained. The scenes are those of train_model.yaml.
defaults:
  - train_model
  - _self_

part: causal_refiner
start: null # shipped, or a model's file, to fine-tune
held_out: 0.03
n_train: 280 # scenes; each keeps about 4 MB under `out`
n_test: 28
steps: 2000
learning_rate: 4e-3
out: runs/live
