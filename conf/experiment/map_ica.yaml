# @package _global_
# Figure 2 of the MAP ICA paper, with this library's extension beside it.
defaults:
  - override /room: map_ica_paper
  - override /array: line_4cm

out: runs/map_ica-${size}
n_scenes: ${by_size:1,10}
seconds: ${by_size:4,10}
sample_rate: 8000
level: 0
snr: 60
plot: [sir]
method:
  n_fft: ${by_size:1024,2048}

hydra:
  sweeper:
    params:
      n_sources: 2,3
      room.rt60: 0.15,0.3
      method: fdica_unrepaired,fdica,map_ica_paper,map_ica_unaligned,map_ica
