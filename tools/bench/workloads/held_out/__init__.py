"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .chat import chat_continuous
from .dataframe import dataframe_queries
from .images import images_serve
from .offload import offload_train
from .recommender import recommender_train
from .rollouts import rollouts_ppo
from .video import video_ddp

WORKLOADS = (
    offload_train,
    video_ddp,
    chat_continuous,
    images_serve,
    dataframe_queries,
    recommender_train,
    rollouts_ppo,
)
