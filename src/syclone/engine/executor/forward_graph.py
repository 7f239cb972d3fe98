"""Build the graph of one forward pass over a range of decoder blocks."""

from dataclasses import replace

from syclone.devices import GraphNode
from syclone.engine.executor.batch_builder import get_metadata_layout
from syclone.engine.executor.buckets import BatchBucket
from syclone.engine.executor.buffers import RunnerBuffers, RunnerScratch
from syclone.engine.executor.sampler import Sampler
from syclone.engine.scheduled_batch import PageTable
from syclone.graph.builder import BatchMetadata, GraphBuilder
from syclone.kernels.batch import BatchBuffers
from syclone.models.decoder import DecoderModel


def build_forward_graph(
    decoder: DecoderModel,
    blocks: range,
    bucket: BatchBucket,
    buffers: RunnerBuffers,
    sampler: Sampler,
) -> list[GraphNode]:
    """Return the nodes that run `blocks` on a batch of size `bucket`.

    The embedding is included if `blocks` starts at 0, and the LM head if `bucket` has outputs.
    """
    layout, metadata = get_metadata_layout(bucket), _bind_metadata(bucket, buffers)
    builder = GraphBuilder(
        buffers.memory_plan, metadata, decoder.hidden_size, decoder.per_layer_input_size
    )
    layers = [layer for index in blocks for layer in decoder.blocks[index]]
    full_batch_layer_count = len(layers)
    if bucket.selects_output_rows:
        full_batch_layer_count = max(0, len(layers) - len(decoder.cache_free_layers))
    if bucket.token_count:
        if blocks.start == 0:
            builder.embed_tokens(builder.residual, decoder.embedding, decoder.embedding_scale)
        for layer in layers[:full_batch_layer_count]:
            layer.build_graph(builder)
    if not bucket.output_count:
        builder.flush_residual()
        return builder.nodes

    logit_indices = buffers.get_metadata_section(bucket, layout.logit_indices)
    if bucket.selects_output_rows:
        builder.select_output_rows(
            logit_indices, buffers.get_metadata_section(bucket, layout.output_rows)
        )
        for layer in layers[full_batch_layer_count:]:
            layer.build_graph(builder)
    elif (bucket.token_count, bucket.output_count) != (1, 1):
        builder.gather_logit_rows(logit_indices)
    hidden_states = builder.read_residual(decoder.final_norm)
    logits = builder.apply_linear(
        hidden_states, decoder.lm_head, RunnerScratch.LOGITS, disable_split_k=True
    )
    logits = replace(logits, softcap=decoder.logit_softcap)
    if bucket.runs_sampler:
        builder.nodes += sampler.build_nodes(bucket, logits, metadata.batch)
    elif not logits.is_raw:
        builder.store_rows(logits, logits)
    return builder.nodes


def _bind_metadata(bucket: BatchBucket, buffers: RunnerBuffers) -> BatchMetadata:
    """Return the device buffers from which the layers read a batch of size `bucket`."""
    layout, cache_config = get_metadata_layout(bucket), buffers.memory_plan.cache_config
    rows, query_tiles, recurrent_chunks = (
        buffers.get_metadata_section(bucket, section)
        for section in (layout.rows, layout.query_tiles, layout.recurrent_chunks)
    )
    has_window_pool = cache_config.window_page_count > 0
    return BatchMetadata(
        BatchBuffers(buffers.get_tokens(), buffers.get_page_table(PageTable.FULL_ATTENTION), rows),
        bucket.token_count,
        query_tiles if bucket.query_tile_count else None,
        bucket.split_kv,
        buffers.get_page_table(PageTable.SLIDING_WINDOW) if has_window_pool else None,
        buffers.get_page_table(PageTable.RECURRENT_STATE) if cache_config.state_count else None,
        recurrent_chunks if bucket.recurrent_chunk_count else None,
    )
