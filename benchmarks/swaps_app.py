"""The service that `benchmarks.swaps` loads: one image in, its logits out."""

import os
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

import mmrt
from benchmarks.swaps import IMAGE, classify

live = mmrt.Live(
    os.environ["MODEL"],
    load=lambda package: mmrt.Session(package, threads=1),
    check=lambda session: np.isfinite(classify(session, IMAGE)).all(),
    watch=0.02,
)
app = FastAPI()


@app.post("/classify")
async def answer(request: Request) -> dict[str, Any]:
    image, pin = await request.body(), live.pin()
    async with pin as session:
        logits = await run_in_threadpool(classify, session, image)
    return {"logits": logits.tobytes().hex(), "version": pin.version.content_id}


@app.get("/ready")
async def ready() -> dict[str, Any]:
    return live.status()
