"""From users' files to rows and tokens: sources, containers, shapes, corpus, encoding, builder."""
