"""The primitives that every separator is made of: their plain-torch specifications, and their fused kernels.

The modules beside ``reference`` specify them. ``cpu`` and ``cuda`` repeat them as kernels, ``backends`` chooses among
those, and ``ops`` registers each one as a differentiable operator.
"""
