"""A service with a graph and a torch module, each replaced whenever its file is. docs/embedding.md explains it.

python -m examples.service.models models
MODELS=models uvicorn examples.service.app:app --workers 4
MODELS=models gunicorn examples.service.app:app --workers 4 --worker-class uvicorn_worker.UvicornWorker --preload
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from fastapi import Body, FastAPI, Request
from fastapi.responses import JSONResponse
from torch import nn

import mmrt
import mmrt.torch

INPUTS = 16
Row = Annotated[list[float], Body(embed=True, min_length=INPUTS, max_length=INPUTS)]

logging.basicConfig(level=logging.INFO, format="%(process)d %(levelname)s %(name)s: %(message)s")
torch.set_num_threads(1)  # OpenMP's threads do not survive the fork of `--preload`


def load_graph(package: mmrt.Package) -> mmrt.Session:
    return mmrt.Session(package, threads=1)


def run_graph(session: mmrt.Session, x: list[float]) -> Any:
    return session.run("y", {"x": [x]})[0]


def load_module(package: mmrt.Package) -> nn.Module:
    def linear(name: str) -> nn.Linear:
        outputs, inputs = package[f"{name}.weight"].shape
        return nn.Linear(inputs, outputs, bias=False, device="meta")

    module = nn.Sequential(linear("0"), nn.ReLU(), linear("2"), nn.ReLU(), linear("4"))
    mmrt.torch.bind(module, package)
    return module.eval()


@torch.inference_mode()
def run_module(module: nn.Module, x: list[float]) -> Any:
    return module(torch.tensor([x]))[0].numpy()


def serve(file: str, load: Any, run: Any) -> mmrt.Live[Any]:
    def check(model: Any) -> bool:
        return bool(np.isfinite(run(model, [1.0] * INPUTS)).all())

    return mmrt.Live(Path(os.environ["MODELS"], file), load, check, watch=float(os.environ.get("WATCH", 1)))


models = {"graph": serve("graph.mmrt", load_graph, run_graph), "torch": serve("module.mmrt", load_module, run_module)}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    for live in models.values():
        await live.areload()  # a worker that was forked from an older version catches up before its first request
    yield
    for live in models.values():
        live.close()


app = FastAPI(lifespan=lifespan)


def answer(name: str, run: Any, x: list[float]) -> dict[str, Any]:
    pin = models[name].pin()
    with pin as model:
        return {"y": run(model, x).tolist(), "version": pin.version.content_id}


@app.post("/graph")
def graph(x: Row) -> dict[str, Any]:
    return answer("graph", run_graph, x)


@app.post("/torch")
def module(x: Row) -> dict[str, Any]:
    return answer("torch", run_module, x)


@app.get("/ready")
async def ready() -> dict[str, bool]:
    for live in models.values():
        async with live.pin():  # raises if the bytes under the model have changed
            pass
    return {"ready": True}


@app.get("/version")
async def version() -> dict[str, Any]:
    return {"worker": os.getpid()} | {name: live.status() for name, live in models.items()}


@app.exception_handler(mmrt.errors.DataLossError)
async def unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"ready": False, "detail": str(error)}, 503)
