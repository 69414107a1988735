import { iconButton } from "./icons.js";
import { recall, remember } from "./preferences.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** The page follows the system, until this button chooses the other theme. Pressed again, it follows it again. */
export function themeButton() {
  const style = document.documentElement.style;
  style.colorScheme = recall("theme");
  return iconButton("theme", "Switch between light and dark", () => {
    const opposite = systemIsDark.matches ? "light" : "dark";
    style.colorScheme = style.colorScheme === opposite ? "" : opposite;
    remember("theme", style.colorScheme);
  });
}
