"""What `/status` says. Any client may read it, so it has counts and none of a request's content."""

from dataclasses import asdict

import mlx.core as mx

from ..checkpoints.downloads import downloads
from ..engine import Request
from .output import OutputProcessor
from .pool import Model
from .protocols.base import Json
from .worker import Worker


def status(worker: Worker) -> Json:
    pool = worker.pool
    models: list[Json] = [_model(model) | {"state": pool.state(model)} for model in pool.models]
    requests = [_request(r, each.model, each.processor) for r, each in worker.generations.items()]
    waiting = [model for model, job in [*pool.claims] if not job.ended]
    waiting += [each.model for each in worker.backlog for _ in range(len(each.plans))]
    requests += [{"model": model.name, "state": "waiting"} for model in waiting]
    memory = {kind: sum(m[f"{kind}_bytes"] for m in models) for kind in ("weights", "prefix_cache")}
    memory |= {"active": mx.get_active_memory(), "limit": pool.limit}
    files = [*map(asdict, downloads.copy())]
    return {"models": models, "requests": requests, "downloads": files, "memory": memory}


def _model(model: Model) -> Json:
    loaded = model.loaded
    return {
        "names": [preset.name for preset in model.source.presets],
        "load_error": model.load_error,
        "weights_bytes": loaded.weight_bytes if loaded else 0,
        "prefix_cache_bytes": loaded.engine.cache.nbytes if loaded else 0,
    }


def _request(request: Request, model: Model, processor: OutputProcessor) -> Json:
    stats, loaded = request.stats, model.loaded
    running = loaded and request in [*loaded.scheduler.running]
    return {
        "model": processor.plan.model,
        "state": "waiting" if not running else "decode" if request.reply.sent else "prefill",
        "prompt_tokens": len(request.prompt),
        "prompt_processed": processor.processed,
        "generated_tokens": request.reply.sent,
        "tokens_per_second": processor.speed,
        "draft_tokens": stats.drafted,
        "accepted_tokens": stats.accepted,
        "depth": stats.last_depth,
    }
