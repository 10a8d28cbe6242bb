"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .diffusion import diffusion_serve
from .pipeline import pipeline_train
from .retrieval import retrieval_rerank

WORKLOADS = (
    pipeline_train,
    diffusion_serve,
    retrieval_rerank,
)
