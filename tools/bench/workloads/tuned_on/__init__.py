"""The workloads of tests/traces/tuned-on."""

from .chat import chat_continuous
from .dataframe import dataframe_queries
from .diffusion import diffusion_serve
from .fsdp1 import fsdp1_translate
from .fsdp2 import fsdp2_train
from .graph import graph_sampled
from .images import images_serve
from .mesh import mesh_refine
from .offload import offload_train
from .pipeline import pipeline_train
from .points import points_densify
from .protein import protein_train
from .recommender import recommender_train
from .retrieval import retrieval_rerank
from .rollouts import rollouts_ppo
from .speech import speech_beam
from .star import star_joins
from .unet import unet_buckets
from .video import video_ddp

WORKLOADS = (
    fsdp2_train,
    unet_buckets,
    graph_sampled,
    fsdp1_translate,
    speech_beam,
    points_densify,
    offload_train,
    video_ddp,
    chat_continuous,
    images_serve,
    dataframe_queries,
    recommender_train,
    rollouts_ppo,
    pipeline_train,
    diffusion_serve,
    retrieval_rerank,
    star_joins,
    protein_train,
    mesh_refine,
)
