"""What :mod:`~torchbss.kernels.fused` is made of. It turns a short function of plain torch into loops.

``traced`` and ``views`` stand for tensors, ``nodes`` and ``buffers`` are what they record, and ``programs`` orders
that into loops. ``cpu.fusion`` and ``cuda.fusion`` write the code.
"""
