# shellcheck shell=sh
# Written by `gpuq install --login-defaults`. Without these, one TensorFlow or JAX script outside the queue takes
# most of the memory of every GPU that it sees.
export TF_FORCE_GPU_ALLOW_GROWTH="${TF_FORCE_GPU_ALLOW_GROWTH:-true}"
export XLA_PYTHON_CLIENT_PREALLOCATE="${XLA_PYTHON_CLIENT_PREALLOCATE:-false}"
