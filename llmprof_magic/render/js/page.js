// The script of a saved page.
import { install } from "./loader.js";

install(JSON.parse(document.getElementById("llmprof-runtime").textContent));
