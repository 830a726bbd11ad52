"""The networks. `variants` describes them without JAX; `build` turns a description into Flax."""
