"""One folder per family. Each family's config and weights modules import no torch."""
