"""The model and the text that the benchmarks share."""

from pydoc_data import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tests import peer

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(n_tokens: int) -> NDArray[np.int32]:
    """English that every Python has, from its language reference, as SmolLM2's tokens."""
    tokenizer = Tokenizer.from_file(str(peer.hub_folder(SMOL_135M) / "tokenizer.json"))
    ids = tokenizer.encode(" ".join(topics.topics["specialnames"].split())).ids
    return np.resize(np.array(ids, np.int32), n_tokens)
