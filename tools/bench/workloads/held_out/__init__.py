"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from .diffusion import diffusion_serve
from .mesh import mesh_refine
from .pipeline import pipeline_train
from .protein import protein_train
from .retrieval import retrieval_rerank
from .star import star_joins

WORKLOADS = (
    pipeline_train,
    diffusion_serve,
    retrieval_rerank,
    star_joins,
    protein_train,
    mesh_refine,
)
