from functools import cache

from transformers import AutoTokenizer

GRANITE = "ibm-granite/granite-4.0-350m"


@cache
def load_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)
