//! The lock shapes as a bar chart.

use crate::cases::{FIFO, Network, SHAPE_PREFIX};
use crate::runner::CaseResult;

const NETWORKS: [(Network, &str); 3] =
    [(Network::Loopback, "#1f77b4"), (Network::Delayed, "#ff7f0e"), (Network::Ensemble, "#2ca02c")];

fn ratio_to_x(ratio: f64) -> f64 {
    170.0 + 75.0 * ratio.log2()
}

fn format_text(x: f64, y: usize, style: &str, text: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y}" {style}>{text}</text>"#)
}

pub fn render_svg(results: &[CaseResult]) -> String {
    let mut names = Vec::new();
    for result in results {
        let name = &result.case.name;
        if name.starts_with(SHAPE_PREFIX) && !names.contains(&name) {
            names.push(name);
        }
    }
    let bottom = 60 + 50 * names.len();
    let height = bottom + 30;
    let font = r#"font-family="sans-serif" font-size="12""#;
    let title = "FIFO lock cycles per second, as a multiple of Curator's (sessions x tasks)";
    let mut elements = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" {font}>"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format_text(10.0, 20, r#"font-size="14""#, title),
    ];
    for ratio in (0..7).map(|power| f64::from(1 << power)) {
        let x = ratio_to_x(ratio);
        elements.push(format!(r##"<path d="M{x:.0} 52V{bottom}" stroke="#ccc"/>"##));
        elements.push(format_text(x, bottom + 16, r#"text-anchor="middle""#, &format!("{ratio}x")));
    }
    for (index, (network, color)) in NETWORKS.into_iter().enumerate() {
        let legend_x = 170.0 + 90.0 * index as f64;
        elements.push(format_text(legend_x, 42, &format!(r#"fill="{color}""#), &format!("■ {network}")));
        for (row, name) in names.iter().enumerate() {
            let result = results.iter().find(|result| result.network == network && result.case.name == **name);
            let Some(ratio) = result.and_then(|result| result.compute_ratio(FIFO)) else { continue };
            let y = 66 + 50 * row + 13 * index;
            let start_x = ratio_to_x(1.0);
            let end_x = ratio_to_x(ratio);
            elements.push(format!(r#"<path d="M{start_x:.0} {y}H{end_x:.0}" stroke="{color}" stroke-width="11"/>"#));
            elements.push(format_text(ratio_to_x(ratio.max(1.0)) + 4.0, y + 4, "", &format!("{ratio:.1}")));
        }
    }
    for (row, name) in names.iter().enumerate() {
        elements.push(format_text(160.0, 83 + 50 * row, r#"text-anchor="end""#, &name[SHAPE_PREFIX.len()..]));
    }
    elements.join("\n") + "\n</svg>\n"
}
