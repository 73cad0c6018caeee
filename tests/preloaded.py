"""What the server of launching.py imports before it forks."""

import gc

import datasets  # noqa: F401
import scipy.stats  # noqa: F401
import sklearn.linear_model  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import AutoTokenizer, BertModel, Trainer, pipeline  # noqa: F401

gc.freeze()  # or else each collection in a child would copy all of these objects
