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
from .convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from .dropout import Dropout
from .feed_forward import PositionWiseFeedForward, SwiGlu
from .initializer import Initializer
from .linear import Embedding, Linear
from .lora import Lora, LoraLinear, MergeLora
from .losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div_loss,
    l1_loss,
    mse_loss,
)
from .norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm
from .pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from .positions import PositionalEncoding, RotaryEncoding
from .recurrent import BiGru, BiLstm, BiRnn, Gru, Lstm, LstmState, Rnn
from .sequential import Flatten, Sequential
from .transformer import TransformerDecoder, TransformerEncoder
from .upsample import Upsample

# Pickles of version 0.1.0 name the files in which these were then.
sys.modules["ruda.nn.multi_head"] = sys.modules["ruda.nn.attention"]
sys.modules["ruda.nn.dot_product"] = sys.modules["ruda.nn.attention"]

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BiGru",
    "BiLstm",
    "BiRnn",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Gelu",
    "GroupNorm",
    "Gru",
    "Initializer",
    "InstanceNorm",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "Lora",
    "LoraLinear",
    "Lstm",
    "LstmState",
    "MaxPool1d",
    "MaxPool2d",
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
    "Upsample",
    "attention",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "elu",
    "gelu",
    "huber_loss",
    "kl_div_loss",
    "l1_loss",
    "leaky_relu",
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
