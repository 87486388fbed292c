name: cacgmm
