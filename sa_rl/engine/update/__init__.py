"""The kernels and types that an update kernel may use."""

# These two compiler utilities are part of that interface, which `sa_rl.engine` exports.
from sa_rl._jit.intrinsics import select as select
from sa_rl._jit.trees import share_array as share_array
