"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .dataframe import dataframe_queries
from .images import images_serve
from .recommender import recommender_train
from .rollouts import rollouts_ppo

WORKLOADS = (
    images_serve,
    dataframe_queries,
    recommender_train,
    rollouts_ppo,
)
