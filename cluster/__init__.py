"""Ray: sessions, the resource plan and pools of actors."""
