"""Attention maps: pages to share, notebook views, and in `explorer` the live app."""

from mechicl.viewer.pages import attention_page, show_attention
