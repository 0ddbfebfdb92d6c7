"""Layers, activations, losses and initializers."""

import sys

from .activations import (
    Gelu,
    PRelu,
    Relu,
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    mish,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from .attention import KeyValueCache, MultiHeadAttention, attention
from .convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .dropout import ChannelDropout, Dropout, GaussianNoise
from .feed_forward import PositionWiseFeedForward, SwiGlu
from .initializer import Initializer
from .linear import Embedding, Linear, linear
from .lora import Lora, LoraLinear, MergeLora
from .losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div_loss,
    l1_loss,
    mse_loss,
)
from .norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LocalResponseNorm, RmsNorm
from .pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from .positions import PositionalEncoding, RotaryEncoding
from .recurrent import BiGru, BiLstm, BiRnn, Gru, Lstm, LstmState, Rnn
from .sequential import Flatten, Sequential
from .transformer import TransformerDecoder, TransformerEncoder
from .unfold import Unfold
from .upsample import Upsample

# The functions `attention` and `linear` hide their files as attributes of this package. Imports and
# pickles find those in `sys.modules`. Pickles of version 0.1.0 also name these two files.
sys.modules["ruda.nn.multi_head"] = sys.modules["ruda.nn.attention"]
sys.modules["ruda.nn.dot_product"] = sys.modules["ruda.nn.attention"]

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "BiGru",
    "BiLstm",
    "BiRnn",
    "ChannelDropout",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GaussianNoise",
    "Gelu",
    "GroupNorm",
    "Gru",
    "Initializer",
    "InstanceNorm",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "LocalResponseNorm",
    "Lora",
    "LoraLinear",
    "Lstm",
    "LstmState",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MergeLora",
    "MultiHeadAttention",
    "PRelu",
    "PositionWiseFeedForward",
    "PositionalEncoding",
    "Relu",
    "RmsNorm",
    "Rnn",
    "RotaryEncoding",
    "Sequential",
    "SwiGlu",
    "TransformerDecoder",
    "TransformerEncoder",
    "Unfold",
    "Upsample",
    "attention",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "elu",
    "gelu",
    "huber_loss",
    "kl_div_loss",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "mse_loss",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
