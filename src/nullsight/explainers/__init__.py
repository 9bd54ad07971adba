"""Attribution methods: our own, and adapters for anybody's."""
