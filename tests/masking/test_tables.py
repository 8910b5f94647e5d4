"""Tables for `mask.on_device` are built beside the requests, which never wait for one."""

import random
import string

import pytest
from support.grammars import reply_grammar

from warmline.kernels.table import Table
from warmline.server.masking.tables import TableBuilder
from warmline.server.turn import Tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def builder():
    return TableBuilder([bytes([byte]) for byte in range(256)] + [b""], [256])


def grammar(*names):
    return reply_grammar([Tool(name) for name in names], finite=True).grammar


def test_a_new_subset_takes_the_usual_path_until_its_table_is_ready(builder):
    assert builder.table(grammar("read")) is None
    packed = builder.table(grammar("read"), wait=True)
    assert Table.unpack(packed).edges.shape[1] == 256 and builder.table(grammar("read")) is packed


def test_a_grammar_too_large_for_a_table_keeps_to_the_usual_path(builder):
    draw = random.Random(0)
    names = ["".join(draw.choices(string.ascii_letters, k=64)) for _ in range(1024)]
    assert builder.table(grammar(*names), wait=True) is None
    assert builder.table(grammar("write"), wait=True)


def test_a_build_that_failed_is_tried_again(builder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(builder, "_stops", None)
        assert builder.table(grammar("again"), wait=True) is None
    assert builder.table(grammar("again"), wait=True)
