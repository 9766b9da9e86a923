"""Every difference between the supported versions of JAX and of Flax."""
