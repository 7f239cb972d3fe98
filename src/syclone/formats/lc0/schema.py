"""The protobuf messages of a Leela Chess Zero network, limited to the fields used here."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is `number:name`, then `:type` unless it is a Layer. A star marks a repeated one.
# Enums are read as integers, so that an error message can report an unknown value.
_MESSAGES = {
    "Net": "1:magic:fixed32 3:min_version:Version 4:format:Format 10:weights:Weights"
    " 11:onnx_model:bytes",
    "Version": "1:major:uint32 2:minor:uint32",
    "Format": "1:weights_encoding:uint32 2:network_format:NetworkFormat",
    "NetworkFormat": "1:input:uint32 3:network:uint32 4:policy:uint32 5:value:uint32"
    " 6:moves_left:uint32 7:default_activation:uint32 8:smolgen_activation:uint32"
    " 9:ffn_activation:uint32 10:input_embedding:uint32",
    "Layer": "1:min_val:float 2:max_val:float 3:params:bytes 4:encoding:uint32",
    "ConvBlock": "1:weights 2:biases 3:bn_means 4:bn_stddivs 5:bn_gammas 6:bn_betas",
    "SEunit": "1:w1 2:b1 3:w2 4:b2",
    "Residual": "1:conv1:ConvBlock 2:conv2:ConvBlock 3:se:SEunit",
    "Smolgen": "1:compress 2:dense1_w 3:dense1_b 4:ln1_gammas 5:ln1_betas 6:dense2_w 7:dense2_b"
    " 8:ln2_gammas 9:ln2_betas",
    "MHA": "1:q_w 2:q_b 3:k_w 4:k_b 5:v_w 6:v_b 7:dense_w 8:dense_b 9:smolgen:Smolgen 10:rpe_q"
    " 11:rpe_k 12:rpe_v",
    "FFN": "1:dense1_w 2:dense1_b 3:dense2_w 4:dense2_b",
    "EncoderLayer": "1:mha:MHA 2:ln1_gammas 3:ln1_betas 4:ffn:FFN 5:ln2_gammas 6:ln2_betas",
    "PolicyHead": "1:ip_pol_w 2:ip_pol_b 3:ip2_pol_w 4:ip2_pol_b 5:ip3_pol_w 6:ip3_pol_b"
    " 7:ip4_pol_w 8:pol_encoder:*EncoderLayer 9:pol_headcount:uint32 10:policy1:ConvBlock"
    " 11:policy:ConvBlock",
    "ValueHead": "1:ip_val_w 2:ip_val_b 3:ip1_val_w 4:ip1_val_b 5:ip2_val_w 6:ip2_val_b"
    " 11:value:ConvBlock",
    "PolicyHeads": "1:ip_pol_w 2:ip_pol_b 3:vanilla:PolicyHead 4:optimistic:PolicyHead"
    " 5:soft:PolicyHead 6:opponent:PolicyHead",
    "ValueHeads": "1:winner:ValueHead 2:q:ValueHead 3:st:ValueHead",
    "Weights": "1:input:ConvBlock 2:residual:*Residual"
    " 37:ip_emb_preproc_w 38:ip_emb_preproc_b 25:ip_emb_w 26:ip_emb_b 39:ip_emb_ln_gammas"
    " 40:ip_emb_ln_betas 33:ip_mult_gate 34:ip_add_gate 41:ip_emb_ffn:FFN"
    " 42:ip_emb_ffn_ln_gammas 43:ip_emb_ffn_ln_betas"
    " 27:encoder:*EncoderLayer 28:headcount:uint32 35:smolgen_w"
    " 11:policy1:ConvBlock 3:policy:ConvBlock 4:ip_pol_w 5:ip_pol_b 17:ip2_pol_w 18:ip2_pol_b"
    " 19:ip3_pol_w 20:ip3_pol_b 22:ip4_pol_w 21:pol_encoder:*EncoderLayer 24:pol_headcount:uint32"
    " 45:policy_heads:PolicyHeads"
    " 6:value:ConvBlock 29:ip_val_w 30:ip_val_b 7:ip1_val_w 8:ip1_val_b 9:ip2_val_w 10:ip2_val_b"
    " 44:value_heads:ValueHeads"
    " 12:moves_left:ConvBlock 31:ip_mov_w 32:ip_mov_b 13:ip1_mov_w 14:ip1_mov_b 15:ip2_mov_w"
    " 16:ip2_mov_b",
}


@functools.cache
def get_net_class() -> Any:
    """Return the class of the top-level `Net` message."""
    descriptor = descriptor_pb2.FileDescriptorProto(name="lc0.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = descriptor.message_type.add(name=message_name)
        for field in fields.split():
            number, name, field_type = [*field.split(":"), "Layer"][:3]
            label = "LABEL_REPEATED" if field_type.startswith("*") else "LABEL_OPTIONAL"
            field_type = field_type.removeprefix("*")
            spec = (
                {"type_name": field_type}
                if field_type in _MESSAGES
                else {"type": f"TYPE_{field_type.upper()}"}
            )
            message.field.add(name=name, number=int(number), label=label, **spec)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
