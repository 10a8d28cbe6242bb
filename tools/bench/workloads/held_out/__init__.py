"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .detection import detection_train
from .experts import experts_train
from .lora import lora_finetune
from .shuffle import shuffle_joins
from .speculative import speculative_serve
from .voices import voices_serve

WORKLOADS = (
    lora_finetune,
    detection_train,
    experts_train,
    speculative_serve,
    voices_serve,
    shuffle_joins,
)
