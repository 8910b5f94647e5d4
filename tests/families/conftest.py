import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.families import FAMILIES, stand_in

os.environ.setdefault("VLLM_CACHE_ROOT", str(Path(__file__).parents[2] / "build" / "vllm"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("families"))


@pytest.fixture(scope="session")
def load():
    """A model as a server would have it, with no flag for a parser."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from warmline.scheduler import versions
    from warmline.server.engine.model import checked
    from warmline.server.engine.parsers import choose_parsers
    from warmline.server.engine.renderers import without_weights

    parser = versions.cli_args().make_arg_parser(FlexibleArgumentParser())

    def load(*flags):
        args = parser.parse_args(["--model", *flags])
        renderer = without_weights(args)
        choose_parsers(args, renderer)
        return SimpleNamespace(args=args, checked=asyncio.run(checked(renderer, args)))

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, load):
    loaded = load(*stand_in(request.param))
    loaded.name, loaded.family = request.param, FAMILIES[request.param]
    return loaded
