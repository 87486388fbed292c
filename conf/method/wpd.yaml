name: wpd
