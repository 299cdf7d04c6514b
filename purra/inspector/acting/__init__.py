"""The inbox, the chat, and every form that changes a Run."""
