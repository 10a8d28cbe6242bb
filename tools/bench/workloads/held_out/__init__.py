"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .dataframe import dataframe_queries
from .diffusion import diffusion_serve
from .images import images_serve
from .pipeline import pipeline_train
from .recommender import recommender_train
from .retrieval import retrieval_rerank
from .rollouts import rollouts_ppo

WORKLOADS = (
    images_serve,
    dataframe_queries,
    recommender_train,
    rollouts_ppo,
    pipeline_train,
    diffusion_serve,
    retrieval_rerank,
)
