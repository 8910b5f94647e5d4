"""A middleware for a server under test. `/ping` with the header `census` counts Warmline's live objects."""

import gc
from collections import Counter

from starlette.responses import JSONResponse


class Census:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if b"census" not in dict(scope.get("headers", ())):
            return await self.app(scope, receive, send)
        gc.collect()
        kinds = (type(one) for one in gc.get_objects())
        counts = Counter(one.__name__ for one in kinds if str(one.__module__).startswith("warmline."))
        await JSONResponse(counts)(scope, receive, send)
