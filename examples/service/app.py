"""Embeddings and reranking, with batching, metrics and hot swap. docs/embedding.md explains it."""

import os

from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import mmrt
from examples.service.text import TextModel

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers share the cores already


def load(package):
    session = mmrt.Session(package)
    return TextModel(session, session.inputs, package.path)


def batched(live, method):
    def predict(rows):
        pin = live.pin()
        with pin as model:
            return method(model, rows), pin.version

    return mmrt.Batcher(predict, max_batch=32)


lives = {name: mmrt.Live(f"{os.environ['MODELS']}/{name}", load, watch=True) for name in ("embedder", "reranker")}
batchers = {
    "embed": batched(lives["embedder"], TextModel.embed),
    "rerank": batched(lives["reranker"], TextModel.rerank),
}
REGISTRY.register(mmrt.Collector(lives | batchers))


async def answer(request):
    match request.url.path, await request.json():
        case "/embed", {"texts": [*texts]} if texts and all(type(text) is str for text in texts):
            key, (values, version) = "embeddings", await batchers["embed"].acall(texts)
        case "/rerank", {"query": str(query), "texts": [*texts]} if texts and all(type(text) is str for text in texts):
            key, (values, version) = "scores", await batchers["rerank"].acall([(query, text) for text in texts])
        case _:
            raise HTTPException(422, 'Send {"texts": ["..."]}, and to /rerank also a "query".')
    return JSONResponse({key: values.tolist(), "version": version.folder})


async def ready(request):
    for live in lives.values():
        async with live.pin():  # raises if the bytes under the model have changed
            pass
    return JSONResponse({"worker": os.getpid()} | {name: live.status() for name, live in lives.items()})


async def failed(request, error):
    return JSONResponse({"error": str(error)}, 503 if isinstance(error, mmrt.errors.Error) else 400)


routes = [Route(path, answer, methods=["POST"]) for path in ("/embed", "/rerank")]
routes += [
    Route("/ready", ready),
    Route("/metrics", lambda _: Response(generate_latest(), 200, None, CONTENT_TYPE_LATEST)),
]
app = Starlette(routes=routes, exception_handlers={mmrt.errors.Error: failed, ValueError: failed})
