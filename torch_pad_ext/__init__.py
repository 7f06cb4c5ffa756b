"""Fast N-d padding, convolution and transposed convolution for PyTorch."""

from . import _launch  # noqa: F401 (it must come before torch)
from ._functional import scripted as _scripted  # noqa: F401 (attaches the TorchScript twins)
from ._functional.conv import conv, conv1d, conv2d, conv3d
from ._functional.conv_transpose import (
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from ._functional.descriptor import PadDescriptor
from ._functional.pad import pad, pad_axes, pad_to_multiple
from ._functional.reshape import reshape
from ._modules.conv import Conv1d, Conv2d, Conv3d, ConvNd
from ._modules.conv_transpose import (
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTransposeNd,
    LazyConvTranspose1d,
    LazyConvTranspose2d,
    LazyConvTranspose3d,
)
from ._modules.pad import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    PadNd,
    PadToMultiple,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    SymmetricPad1d,
    SymmetricPad2d,
    SymmetricPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from ._modules.reshape import Reshape
from ._ops.settings import allow_winograd, tune
from ._rewrite import enable as _enable
from ._rewrite.aoti import aoti_configs
from ._rewrite.convert import convert, revert
from ._rewrite.enable import disable, enable, is_enabled
from ._rewrite.explain import explain
from ._rewrite.freeze import freeze
from ._rewrite.report import report
from ._version import __version__ as __version__

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvNd",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTransposeNd",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "PadDescriptor",
    "PadNd",
    "PadToMultiple",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "Reshape",
    "SymmetricPad1d",
    "SymmetricPad2d",
    "SymmetricPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "allow_winograd",
    "aoti_configs",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "explain",
    "freeze",
    "is_enabled",
    "pad",
    "pad_axes",
    "pad_to_multiple",
    "report",
    "reshape",
    "revert",
    "tune",
]

# Pickles then hold the public names, and stay loadable when a private module moves.
for _name in __all__:
    globals()[_name].__module__ = __name__

_enable.follow_environment()
