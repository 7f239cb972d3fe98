"""Host-side allocation of KV cache pages and recurrent states, and prefix caching."""
