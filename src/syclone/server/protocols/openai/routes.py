"""The routes under `/v1`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from syclone.server.errors import APIError
from syclone.server.protocols.json_body import create_json_response
from syclone.server.protocols.openai.bodies import (
    ChatCompletionBody,
    EmbeddingBody,
    TextCompletionBody,
)
from syclone.server.protocols.openai.encoders import (
    ChatCompletionEncoder,
    EmbeddingEncoder,
    TextCompletionEncoder,
    format_model_info,
)
from syclone.server.streaming import EngineResponse, RequestQueue


def create_openai_router(queue: RequestQueue) -> APIRouter:
    router = APIRouter()
    router.post("/v1/chat/completions")(partial(create_chat_completion, queue))
    router.post("/v1/completions")(partial(create_text_completion, queue))
    router.post("/v1/embeddings")(partial(create_embeddings, queue))

    @router.get("/v1/models")
    async def list_models() -> Response:
        info = await queue.worker.get_model_info()
        models = [format_model_info(info)] if info else []
        return create_json_response({"object": "list", "data": models})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if not (info := await queue.worker.get_model_info()) or info.name != name:
            raise APIError(404, f"there is no model {name}", "model_not_found")
        return create_json_response(format_model_info(info))

    return router


async def create_chat_completion(queue: RequestQueue, http_request: Request) -> Response:
    body = await ChatCompletionBody.parse_request(http_request)
    request = body.build_request()
    encoder = ChatCompletionEncoder(request.include_logprobs, body.include_usage)
    return EngineResponse(queue, request, encoder)


async def create_text_completion(queue: RequestQueue, http_request: Request) -> Response:
    body = await TextCompletionBody.parse_request(http_request)
    request = body.build_request()
    encoder = TextCompletionEncoder(request.include_logprobs, body.include_usage)
    return EngineResponse(queue, request, encoder)


async def create_embeddings(queue: RequestQueue, http_request: Request) -> Response:
    body = await EmbeddingBody.parse_request(http_request)
    encoder = EmbeddingEncoder(use_base64=body.encoding_format == "base64")
    return EngineResponse(queue, body.build_request(), encoder)
