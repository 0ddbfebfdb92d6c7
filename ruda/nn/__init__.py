"""Layers, activations, losses and initializers."""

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
from .convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from .dot_product import attention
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
from .multi_head import KeyValueCache, MultiHeadAttention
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
