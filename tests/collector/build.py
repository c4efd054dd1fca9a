"""Builds a real OpenTelemetry Collector from its Go modules, outside the checkout. Needs Go."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

VERSION = "v0.165.0"
STABLE_VERSION = "v1.71.0"  # what the modules that have reached 1.0 are called in the same release
CORE = "go.opentelemetry.io/collector"
CONTRIB = "github.com/open-telemetry/opentelemetry-collector-contrib"
COMPONENTS = {
    "Receivers": [f"{CORE}/receiver/otlpreceiver"],
    "Processors": [
        f"{CORE}/processor/batchprocessor",
        f"{CORE}/processor/memorylimiterprocessor",
        f"{CONTRIB}/processor/filterprocessor",
        f"{CONTRIB}/processor/redactionprocessor",
        f"{CONTRIB}/processor/tailsamplingprocessor",
        f"{CONTRIB}/processor/transformprocessor",
    ],
    "Exporters": [f"{CORE}/exporter/otlphttpexporter", f"{CONTRIB}/exporter/fileexporter"],
    "Extensions": [f"{CONTRIB}/extension/storage/filestorage"],
}
PROVIDERS = [f"{CORE}/confmap/provider/envprovider", f"{CORE}/confmap/provider/fileprovider"]
MAIN = """package main

import (
	"log"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/otelcol"
	"go.opentelemetry.io/collector/service/telemetry/otelconftelemetry"
%(imports)s
)

func factories() (all otelcol.Factories, err error) {
	all.Telemetry = otelconftelemetry.NewFactory()
%(factories)s
	return
}

func main() {
	settings := otelcol.CollectorSettings{
		BuildInfo: component.BuildInfo{Command: "otelcol", Version: "%(version)s"},
		Factories: factories,
	}
	settings.ConfigProviderSettings.ResolverSettings.ProviderFactories = []confmap.ProviderFactory{%(providers)s}
	if err := otelcol.NewCommand(settings).Execute(); err != nil {
		log.Fatal(err)
	}
}
"""


def _factories(modules):
    return ", ".join(f"{module.rpartition('/')[2]}.NewFactory()" for module in modules)


def binary() -> Path:
    """Return the Collector's program. The first call takes minutes; a change of components builds a new one."""
    components = [module for modules in COMPONENTS.values() for module in modules]
    main = MAIN % {
        "imports": "\n".join(f'\t"{module}"' for module in components + PROVIDERS),
        "factories": "\n".join(
            f"\tif all.{kind}, err = otelcol.MakeFactoryMap({_factories(modules)}); err != nil {{ return }}"
            for kind, modules in COMPONENTS.items()
        ),
        "providers": _factories(PROVIDERS),
        "version": VERSION,
    }
    cache = Path(os.environ.get("SPANVET_LIVE_CACHE", Path.home() / ".cache/spanvet-live")).resolve()
    program = cache / f"otelcol-{hashlib.sha256(main.encode()).hexdigest()[:12]}"
    if program.exists():
        return program
    pins = [f"{module} {VERSION}" for module in [f"{CORE}/otelcol", f"{CORE}/service", *components]]
    pins += [f"{module} {STABLE_VERSION}" for module in PROVIDERS]
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as name:
        folder = Path(name)
        (folder / "main.go").write_text(main)
        (folder / "go.mod").write_text("module otelcol\ngo 1.26.0\n" + "".join(f"require {pin}\n" for pin in pins))
        command = ["go", "build", "-mod=mod", "-trimpath", "-ldflags=-s -w", "-o", "otelcol", "."]
        subprocess.run(command, cwd=folder, env=os.environ | {"CGO_ENABLED": "0"}, check=True)
        return (folder / "otelcol").replace(program)
