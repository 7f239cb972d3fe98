"""The Nitro API: loading and unloading a model, and aliases of two OpenAI routes."""

import json
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from syclone.chat.prefix_template import RolePrefixes
from syclone.server.auth import NITRO_UNLOAD_PATH
from syclone.server.errors import create_not_loaded_error
from syclone.server.protocols.json_body import RequestBody, create_json_response
from syclone.server.protocols.openai.encoders import format_model_info
from syclone.server.protocols.openai.routes import create_chat_completion, create_embeddings
from syclone.server.requests import LoadRequest
from syclone.server.streaming import RequestQueue

_BASE_PATH = "/inferences/llamacpp"


class LoadModelBody(RequestBody):
    """The body of `loadmodel`. `embedding` is ignored, because embeddings are always enabled."""

    llama_model_path: str
    ctx_len: int | None = None
    ngl: int | None = None
    n_parallel: int | None = None
    cpu_threads: int | None = None
    grammar_file: str = ""
    pre_prompt: str = ""
    system_prompt: str = "ASSISTANT's RULE: "
    user_prompt: str = "USER: "
    ai_prompt: str = "ASSISTANT: "

    def build_request(self) -> LoadRequest:
        # As in llama.cpp, a context of 0 tokens and -1 GPU layers select the defaults.
        options = {
            "ctx_size": self.ctx_len or None,
            "gpu_layers": None if self.ngl == -1 else self.ngl,
            "sequences": self.n_parallel,
            "threads": self.cpu_threads,
        }
        return LoadRequest(
            self.llama_model_path,
            {name: value for name, value in options.items() if value is not None},
            self.grammar_file or None,
            self._build_role_prefixes(),
        )

    def _build_role_prefixes(self) -> RolePrefixes | None:
        """The default prefixes apply only if the client has sent at least one that is not empty."""
        fields = {"pre_prompt", "system_prompt", "user_prompt", "ai_prompt"}
        if not any(self.model_dump(include=fields, exclude_unset=True).values()):
            return None
        return RolePrefixes(self.pre_prompt, self.system_prompt, self.user_prompt, self.ai_prompt)


def create_nitro_router(queue: RequestQueue, request_shutdown: Callable[[], None]) -> APIRouter:
    router, worker = APIRouter(), queue.worker
    router.post(f"{_BASE_PATH}/chat_completion")(partial(create_chat_completion, queue))
    router.post(f"{_BASE_PATH}/embedding")(partial(create_embeddings, queue))

    @router.post(f"{_BASE_PATH}/loadmodel")
    async def load_model(request: Request) -> Response:
        body = await LoadModelBody.parse_request(request)
        await worker.load_model(body.build_request())
        return create_json_response({"message": "Model loaded successfully"})

    @router.get(NITRO_UNLOAD_PATH)
    async def unload_model() -> Response:
        await worker.unload_model()
        return create_json_response({"message": "Model unloaded successfully"})

    @router.get(f"{_BASE_PATH}/modelstatus")
    async def get_model_status() -> Response:
        if not (info := await worker.get_model_info()):
            raise create_not_loaded_error()
        model_data = json.dumps(format_model_info(info))
        return create_json_response({"model_loaded": True, "model_data": model_data})

    @router.get("/healthz")
    async def check_liveness() -> Response:
        return create_json_response({"message": "The server is running"})

    @router.delete("/processmanager/destroy")
    async def stop_server() -> Response:
        request_shutdown()
        return create_json_response({"message": "The server is shutting down"})

    return router
